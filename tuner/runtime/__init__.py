"""What a dispatching process needs: the snapshot, resolution, dispatch and the compile cache."""
