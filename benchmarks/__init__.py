"""Speed beside the peers, and the published scores."""
