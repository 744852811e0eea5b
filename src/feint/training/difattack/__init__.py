"""The training of DifAttack's autoencoder."""
