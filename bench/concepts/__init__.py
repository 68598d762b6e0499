"""The experiments behind docs/concepts.md. Each is resumable: what it has computed stays in --cache."""
