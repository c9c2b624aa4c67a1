"""The processes that hold the ranks' places in a job, and the supervisor's lines to them."""
