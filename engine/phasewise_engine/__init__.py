"""The inference engine that both worker roles run: block pool, scheduler and model runners."""
