"""Models in the formats that other tools load."""
