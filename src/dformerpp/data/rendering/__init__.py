"""A small ray caster, which makes labelled scenes for the demo, the tests and synthetic pretraining."""
