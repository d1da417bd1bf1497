"""A user's measures for `quality=[module:function]`."""

import numpy as np


def mae(picture, reference):
    return np.abs(np.asarray(picture, float) - np.asarray(reference, float)).mean()


def closeness(picture, reference):
    return -mae(picture, reference)


def crashes_late(picture, reference):
    """It passes the trial, whose pictures are grey."""
    if np.ptp(np.asarray(reference), axis=2).any():
        raise RuntimeError("no colours, please")
    return 0


def one_argument(picture):
    return 0


def wordy(picture, reference):
    return "fine"
