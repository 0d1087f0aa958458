"""`mxfour draft`: a target's own replies, a drafter trained on those, and how well that does."""
