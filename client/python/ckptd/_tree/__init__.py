"""Converts between a caller's Python state and a checkpoint's tree of nodes.

A save is flatten.py. A load starts in restore.py, which selects keys (select.py), compares them
with the caller's state (match.py), reads tensors (read.py) and, after a failure, puts the state
back (undo.py). Both see values through the forms of forms.py, which classes.py gives them.

The template, `like` in the code, is the state that a load fills or imitates. A note is a fact that
is stored on a node without being part of the state, such as a tensor's device."""
