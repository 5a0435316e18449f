"""The ranks of a job: their rendezvous, their collectives, and how a failure on one ends them all."""
