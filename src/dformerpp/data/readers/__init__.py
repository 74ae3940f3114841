"""One file or array of colour, depth or labels, in whatever form it was saved."""
