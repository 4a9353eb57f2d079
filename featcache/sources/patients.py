"""The groups that the patient ids in DICOM files give."""

from collections.abc import Iterable

PATIENT_CODE = "patient-"  # and then a hash of the id
NOBODY = "anonymous"  # in place of a code, for a patient id that is a placeholder


def one_patient_code(groups: Iterable[str]) -> bool:
    """Whether anonymising has left every DICOM file with the same patient id."""
    named = [group for group in groups if group]
    return len(named) > 1 and len(set(named)) == 1 and named[0].startswith(PATIENT_CODE)
