"""Stand-ins for a GPU. They run our code for one; they prove nothing about any."""
