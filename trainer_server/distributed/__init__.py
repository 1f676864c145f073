"""A back end as several processes: starting the ranks, ordering them, and sharding a model over them."""
