"""Parameters that trainers hold in shards: interception, and the collectives of a step."""
