//! Plain, slow collectives that outboard's results are checked against.
