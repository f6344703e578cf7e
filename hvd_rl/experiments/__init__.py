"""From runs to results: sweeps, reports, videos and export."""
