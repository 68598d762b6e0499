"""How an instruction model is asked, held to the article's words, searched and run."""
