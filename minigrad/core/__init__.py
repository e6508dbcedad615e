"""The values that everything else is made of: ops, graphs, types, sizes, devices and pytrees."""
