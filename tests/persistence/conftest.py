from tests.monitoring.conftest import fit_single_entity_model, fit_two_entity_model  # noqa: F401
