"""Rows that the tests look for, and what a run's own tables say of its rows."""

PASSAGE = "Nairobi lies on the <i>Athi</i> plains."
QUESTIONS = {
    "row 2": "What is the capital of Kenya?",
    "row 3": "What is the capital of Diyarbakır  Province?",
    "row 5": "What is the capital of São Tomé?",
}


def knocked_out(study, dataset, position, layer):
    wanted = "dataset == @dataset and position == @position and layer == @layer"
    rows = study.positions.query(f"{wanted} and experiment == 'knockout'").set_index("id")
    return rows.assign(flipped=(rows["before"] > 0.5) != (rows["after"] > 0.5))
