"""report.html: one offline page about a run or a sweep."""
