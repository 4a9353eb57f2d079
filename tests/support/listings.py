"""A listing's table as rows, to compare with what a test expects."""

from collections import namedtuple

from featcache.sources.source import class_names

Row = namedtuple("Row", "path label split group")


def rows_in(listing):
    table = listing.table
    return list(map(Row, table.path, table.label_names, table.split, table.group))


def classes_of(source, wording=None):
    return class_names(source.listing.labels, source.listing.wording | (wording or {}), source.path)
