"""From the many column formats of data sets to one `Example`."""
