"""A made-up study at three sites, with several images of each patient."""

import numpy as np

import featcache

SITES = np.array(["north", "south", "west"])


def clinic(
    path, disease=2.0, site=0.0, confounded=False, patients=90, labels=("well", "ill"), **more
):
    """The features show the patient, and so much of the `disease` and the `site`.

    If `confounded`, nine in ten are ill in the north, half in the west, and one in ten in the south.
    An image's path is `PATIENT-NUMBER`.
    """
    generator = np.random.default_rng(0)
    site_of = np.arange(patients) % 3
    chance = np.array([0.9, 0.1, 0.5])[site_of] if confounded else 0.5
    is_ill = (generator.random(patients) < chance).astype(int)
    centres = generator.normal(size=(patients, 24))
    centres[:, 0] += disease * is_ill
    centres[:, 1:4] += site * np.eye(3)[site_of]
    patient = np.repeat(np.arange(patients), 1 + np.arange(patients) % 4)
    columns = {
        "site": SITES[site_of],
        "sex": generator.choice(["F", "M"], patients),
        "age": generator.integers(20, 90, patients),
        "ward": np.where(np.arange(patients) < 4, "annex", "main"),
    }
    arguments = {
        "paths": [f"{each}-{number}" for number, each in enumerate(patient)],
        "labels": np.array(labels)[is_ill[patient]],
        "groups": [f"p{each}" for each in patient],
        "columns": {name: cells[patient] for name, cells in columns.items()},
    }
    features = centres[patient] + 0.2 * generator.normal(size=(len(patient), 24)) + 3
    return featcache.from_arrays(path, features, **arguments | more).path
