"""What Lowtide knows of other libraries by name. It imports none of them."""
