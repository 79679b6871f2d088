"""`report`: a run's folder as one page, and its recording as a trace."""
