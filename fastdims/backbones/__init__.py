"""Pretrained networks that read frames."""
