"""The statistics, figures and tables that compare many runs."""
