"""The architectures in `models.registry`: each module has a network, a model and a learner."""
