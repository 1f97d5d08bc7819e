#include "proto/filesystem.h"

#include <stddef.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define FUSE_TYPE 0x65735546
#define V9FS_TYPE 0x01021997

bool filesystem_is_shared(int fd, uint32_t type)
{
	/* NFS, SMB, CIFS, SMB2, Ceph, Lustre, GPFS, BeeGFS, PanFS, WekaFS, AFS, kAFS. */
	static const uint32_t network_types[] = { 0x6969,     0x517b,	  0xff534d42, 0xfe534d42,
						  0x00c36400, 0x0bd00bd0, 0x47504653, 0x19830326,
						  0xaad7aaea, 0x18031977, 0x5346414f, 0x6b414653 };
	for (size_t i = 0; i < sizeof(network_types) / sizeof(*network_types); i++)
		if (network_types[i] == type)
			return true;

	/* FUSE, which includes virtiofs, and 9p keep their locks to one mount, so two daemons could
	 * each hold the store through a mount of its own. Two kinds have no second mount: a disk's
	 * (fuseblk), and the root of a container or a VM (fuse-overlayfs, gVisor, Kata). */
	struct stat own, root;
	if (type != FUSE_TYPE && type != V9FS_TYPE)
		return false;
	return fstat(fd, &own) < 0 || stat("/", &root) < 0 ||
	       (major(own.st_dev) == 0 && own.st_dev != root.st_dev);
}
