"""The frozen results of operations, each beside the module that lays it out."""
