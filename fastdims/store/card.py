"""The model card that `push_to_hub` starts a repository with."""

from fastdims.store.architecture import class_name
from fastdims.store.folder import ModelFolder

_PAPER = (
    'Li, Chen, Gao, Chan, Zhao and Yan, "VMSMO: Learning to Generate Multimodal Summary for Video-based News '
    'Articles" (EMNLP 2020)'
)


def model_card(folder: ModelFolder, repo_id: str) -> str:
    """What the model is and how to load it. It says nothing of the data, and names no folder.

    Args:
        folder: The model.
        repo_id: Its name on the Hub.

    Returns:
        Markdown, after the Hub's metadata.

    Example:
        >>> model_card(ModelFolder.open("model"), "owner/name")
    """
    config, text, backbone = folder.settings.model, folder.settings.text, folder.backbone
    metadata = ["library_name: fastdims", "tags: [dims, multimodal-summarization]"]
    facts = {"Hidden size": f"{config.hidden_size}", "Vocabulary": f"{config.vocab_size:,} ids"}
    tasks = []
    if config.summary:
        metadata.append("pipeline_tag: summarization")
        tasks.append("writes a short summary of a news article")
    if config.chooses_cover:
        tasks.append("chooses a cover frame from an article's video")
    if folder.vocabulary:
        facts["Reads"] = f"The first {text.source_length:,} words of an article"
    if backbone:
        facts["Backbone"] = f"A {backbone.kind} model" if backbone.weights else f"`{backbone.source}`"

    model_class = class_name(folder.architecture) or "fastdims.DIMS"
    usage = ["import fastdims", "", f'model = {model_class}.from_pretrained("{repo_id}")']
    if folder.vocabulary:
        inputs = 'article, "video.mp4"' if backbone else "article"
        if backbone and backbone.kind == "precomputed":
            inputs = 'article, "features.npy"'
        usage.append(f'result = fastdims.Summarizer.from_pretrained("{repo_id}")({inputs})')
    blocks = [
        "\n".join(["---", *metadata, "---"]),
        f"# {repo_id}",
        f"This model {' and '.join(tasks)}. It is fastdims's DIMS, after {_PAPER}.",
        f"It needs the class `{model_class}`, whose code is not in this repository."
        if folder.architecture
        else "",
        "\n".join(["```python", *usage, "```"]),
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]),
        "`config.json` has every setting.",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
