"""The rules for `vmap`, derivatives and meshes, written once for every op."""
