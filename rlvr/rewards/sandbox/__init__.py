"""Run model-written Python where it can do no harm, and judge it from outside."""
