"""What operators and collectives cost on a cluster."""
