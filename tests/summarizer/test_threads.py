import json
import subprocess
import sys

from tests.corpora import video_model, video_rows
from tests.pretrained.tiny import prose


def test_threads_get_the_serial_results_and_disturb_no_other(bart, siglip, resnet_clip):
    articles = [prose(sentences, seed=sentences) for sentences in (7, 12, 20)]
    arguments = bart, siglip, resnet_clip, video_model(), video_rows()[0]["video"], *articles
    command = [sys.executable, "-m", "tests.summarizer.crowd", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["cold"] == report["warm"] == report["serial"]
    assert report["separate"] == report["serial"][:: len(articles)] * 2
    # Every number that it drew was float32, and was the next of its own seed's.
    assert report["seen"] == [["torch.float32", True]]
