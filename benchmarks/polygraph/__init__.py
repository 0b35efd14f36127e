"""The detector of a finished study beside LM-Polygraph's estimators, on the same answers.

Every score comes from one of LM-Polygraph's estimators. `greedy` and `sampling` give them their
statistics by a cheaper route than its own, and `reference` checks that route and times its own.
`supervised` fits an estimator on the train rows, and `comparison` makes the table.

An estimator with several settings gives a score for each, and we call those its forms. A table of
scores has a column `method/form` for each, which holds an uncertainty: higher is likelier wrong.
"""
