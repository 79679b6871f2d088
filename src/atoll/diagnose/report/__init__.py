"""`atoll report`: a run's folder as one HTML page, and its recording as a trace."""
