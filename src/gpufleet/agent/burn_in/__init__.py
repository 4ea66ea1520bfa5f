"""The burn-in. It is apart from trials/, which travels whole with every validation and switch."""
