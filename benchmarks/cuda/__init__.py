"""A first look at a GPU: are the results right, and how fast does it train?"""
