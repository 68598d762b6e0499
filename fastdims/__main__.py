from fastdims.cli import main

main()
