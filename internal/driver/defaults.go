package driver

// DefaultDepth is how many requests a queue holds if its configuration does not say.
const DefaultDepth = 128
