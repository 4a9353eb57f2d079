import io

import numpy as np
from pydicom import Dataset, uid

RAMP = np.arange(256).reshape(16, 16)
STORED = (RAMP * 8).astype("u2")


def dataset_of(values=STORED, photometric="MONOCHROME2", bits=12, **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits)
    dataset.update(tags)
    return dataset


def written(dataset):
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
