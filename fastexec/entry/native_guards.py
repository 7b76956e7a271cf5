def write_native(*a):
    return False
