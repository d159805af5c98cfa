"""Where raw rows come from: files, folders, the Hub, memory and the demos."""
