"""Networks that feint trains, shared by training and by the attacks that use them."""
