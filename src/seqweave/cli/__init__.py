"""The `seqweave` command."""
