"""From a graph and a request to the cheapest strategies that fit."""
