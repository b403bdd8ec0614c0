"""Parameters in blocks of rows on servers: `store` is the trainers' side, `block_server` theirs."""
