"""All that is known of earlier releases. It turns what they stored into the types of today, and changes no file.

Commit 90285fa is the first release and 9c857ff the second. Both wrote `"format": 1` in run.json. Such a run keeps that
format when it is resumed, since its digests and its held-out rows stay as they were.

records       run.json, config.yaml, forktune.json and a checkpoint's state
rows          which rows a run read and held out, and its digests of them
answers       the tokens that they gave an answer
best_step     the rows that chose `train.keep_best`'s step
fingerprints  the first release's digest of a model
"""
