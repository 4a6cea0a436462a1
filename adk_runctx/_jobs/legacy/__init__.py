"""Upgrades what earlier releases stored, so that the rest of the package knows one format.

`files` reads their folders, `setups` works out what those did not store, `digests` checks that such
a folder belongs to a job, and `pickles` loads their pickled results. A field that was merely added
has a default, and needs no code here.
"""
