"""What many tests share: rigs, scripts, tools and servers."""
