"""The operators that the layers call. All device, dtype, export and int8 branches are in this package."""
