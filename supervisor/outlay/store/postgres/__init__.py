"""A journal in Postgres, for replicas on any number of machines."""
