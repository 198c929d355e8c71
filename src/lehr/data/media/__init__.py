"""Images, audio and video. Each becomes a matrix with a row for each position that it takes in a sequence."""
